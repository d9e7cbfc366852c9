"""Make-believe hosts, and a cluster file for each shape of cluster that is run on them."""
