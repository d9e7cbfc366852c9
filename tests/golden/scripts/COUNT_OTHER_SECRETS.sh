{ GET || echo '"value":"unread"'; } | grep -o '"value":"[^"]*' | grep -vcF -e WANTED || :
