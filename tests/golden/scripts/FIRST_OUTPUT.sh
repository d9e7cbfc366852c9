found=$(FIRST) && if [ -n "$found" ]; then echo "$found"; else SECOND; fi
