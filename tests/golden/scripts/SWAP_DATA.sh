[ -d DATA/restored/member ] || exit 0
[ ! -d DATA/member ] || mv DATA/member ASIDE
mv DATA/restored/member DATA; rmdir DATA/restored
