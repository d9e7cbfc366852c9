[ "$(tr -s '\t' ' ' <PATH)" = VALUE ]
