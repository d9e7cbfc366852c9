firewall-cmd -q --zone=trusted --remove-source=SUBJECT || :
firewall-cmd -q --permanent --zone=trusted --remove-source=SUBJECT ||
  firewall-offline-cmd -q --zone=trusted --remove-source=SUBJECT || :
