[ -e PATH ] || [ -L PATH ]
