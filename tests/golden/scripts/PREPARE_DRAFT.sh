own_file PATH; umask 077; : >DRAFT
