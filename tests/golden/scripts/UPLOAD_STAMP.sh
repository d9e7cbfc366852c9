"$STATE"/stamps/DIGEST-"$(stat -c %s-%i-%.9Y PATH)"
