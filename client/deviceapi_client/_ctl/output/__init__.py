"""How `device-ctl` shows objects: tables, formats and advice."""
