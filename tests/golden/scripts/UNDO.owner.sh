entry=SUBJECT; chown "${entry%% *}" "${entry#* }" || :
