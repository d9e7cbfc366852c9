printed=$(SCRIPT); [ -z "$printed" ]
