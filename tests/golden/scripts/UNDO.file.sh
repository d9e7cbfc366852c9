rm -f SUBJECT
