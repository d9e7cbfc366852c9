uname -mr
