rm "$file"
