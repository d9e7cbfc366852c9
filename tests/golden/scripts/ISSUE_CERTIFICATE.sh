if [ ! -s FILE.crt ] || [ ! -s FILE.key ]; then
  rm -f FILE.crt FILE.key
  kubeadm init phase certs NAME --config CONFIG; sync FILE.crt FILE.key
fi
