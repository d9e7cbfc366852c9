echo TEXT >>/proc/"$pid"/fd/1
