[ ! -e PATH ] || { printf +; cat PATH; }
