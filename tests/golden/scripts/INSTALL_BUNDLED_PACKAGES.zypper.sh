cd FOLDER; zypper -n --disable-repositories install --allow-unsigned-rpm ./*.rpm
