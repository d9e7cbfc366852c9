"""The small steps as a pyinfra deploy. A guard shares its command's round trip."""

from io import StringIO

from pyinfra.operations import files, server

from bench.programs import work

for path, text in work.FILES.items():
    files.put(src=StringIO(text), dest=path, mode="644", create_remote_dir=False)
for guard, command in work.COMMANDS.items():
    server.shell(commands=[f"{guard} || {command}"])
