ctr -n k8s.io tasks ls; ctr -n k8s.io images ls
