ip -4 address flush to SUBJECT || :
