mkdir -p FOLDER; echo '#!/bin/sh' >FOLDER/crictl; chmod +x FOLDER/crictl
PATH=$PATH:FOLDER
