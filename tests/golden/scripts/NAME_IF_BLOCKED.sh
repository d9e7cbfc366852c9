{ connect ADDRESS PORT 2>/dev/null || echo NAME:PORT; } &
