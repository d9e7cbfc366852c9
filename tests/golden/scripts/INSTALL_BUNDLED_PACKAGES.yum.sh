cd FOLDER; yum -y --disablerepo='*' localinstall ./*.rpm
