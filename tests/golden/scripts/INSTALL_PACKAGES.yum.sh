yum -y --setopt=skip_missing_names_on_install=0 install NAMES
