case $(head -n 1 PATH) in '#!'*) with=$(head -n 1 PATH | cut -c 3-) ;; *) with='sh -e' ;; esac
$with PATH
