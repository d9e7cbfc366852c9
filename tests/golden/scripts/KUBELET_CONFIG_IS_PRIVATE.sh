config=/var/lib/kubelet/config.yaml; [ ! -e $config ] || [ "$(stat -c %a $config)" = 600 ]
