groupdel SUBJECT || :
