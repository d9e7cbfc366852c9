note 'swap on'; swapoff -a
