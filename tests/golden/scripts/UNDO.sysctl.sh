entry=SUBJECT; printf '%s\n' "${entry#* }" >"${entry%% *}" || :
