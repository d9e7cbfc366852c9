userdel SUBJECT || :
