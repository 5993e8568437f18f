safe_ipam_file_flag: "--no-daemon-config={{ not (safe_ipam_edits_daemon_json | bool) }}"
