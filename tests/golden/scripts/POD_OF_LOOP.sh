$pod-HOST
