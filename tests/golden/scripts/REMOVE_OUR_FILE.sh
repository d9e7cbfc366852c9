! noted 'file 'PATH || rm -f PATH
