for package in NAMES; do rpm -q --whatprovides "$package" >/dev/null || exit 1; done
