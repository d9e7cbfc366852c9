mkdir -p FOLDER; cd FOLDER; printf %s TEXT >.hook
"$(command -v bash || echo sh)" .hook
