# The safe-ipam binary on the control node, for the hosts' architecture. Leave it empty if the hosts have the .deb or the .rpm.
safe_ipam_binary: ""

# The lines of /etc/safe-ipam/settings.conf, such as {MODE: warn, EXCLUDE: [10.20.0.0/16]}.
safe_ipam_settings: {}

# Range files on the control node, which are copied to /etc/safe-ipam/ranges.d.
safe_ipam_range_files: []

# The names of files in that folder that are to be deleted, and whose ranges are to count no more.
safe_ipam_retired_range_files: []

# Make this false if another role writes daemon.json. This one then shows the keys to give to that.
safe_ipam_edits_daemon_json: true

# More flags for protect, such as --guard or --no-restart.
safe_ipam_flags: []
