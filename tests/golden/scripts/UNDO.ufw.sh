ufw delete allow from SUBJECT || :
