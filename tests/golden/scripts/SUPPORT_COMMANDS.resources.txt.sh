uptime; free -m; df -lh; df -li
