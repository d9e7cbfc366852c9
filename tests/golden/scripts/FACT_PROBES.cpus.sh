nproc --all
