cd FOLDER; dnf -y --disablerepo='*' install ./*.rpm
