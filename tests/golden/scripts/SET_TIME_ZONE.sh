ls ZONE; own_file /etc/localtime; ln -sfn ZONE /etc/localtime
