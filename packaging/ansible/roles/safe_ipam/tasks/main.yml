- name: Install the command
  ansible.builtin.copy:
    src: "{{ safe_ipam_binary }}"
    dest: /usr/local/bin/safe-ipam
    mode: "0755"
  when: safe_ipam_binary | length > 0
  register: safe_ipam_command

- name: Make the folder for range files
  ansible.builtin.file:
    path: /etc/safe-ipam/ranges.d
    state: directory
    mode: "0755"

# The settings come first, so that a new list is never in force without its holes.
- name: Write the settings
  ansible.builtin.template:
    src: settings.conf.j2
    dest: /etc/safe-ipam/settings.conf
    mode: "0644"

- name: Copy the range files
  ansible.builtin.copy:
    src: "{{ item }}"
    dest: /etc/safe-ipam/ranges.d/
    mode: "0644"
  loop: "{{ safe_ipam_range_files }}"

- name: Delete the retired range files
  ansible.builtin.file:
    path: /etc/safe-ipam/ranges.d/{{ item | basename }}
    state: absent
  loop: "{{ safe_ipam_retired_range_files }}"
  register: safe_ipam_deleted

# A file that is only gone still counts.
- name: Let go of their ranges
  ansible.builtin.command:
    argv: [safe-ipam, set, "EXCLUDE_FROM-={{ item.path }}"]
  loop: "{{ safe_ipam_deleted.results | select('changed') }}"
  loop_control:
    label: "{{ item.path }}"
  changed_when: true

# Its exit status is 1 also while a step waits for a person, which is no reason to run protect.
- name: See what is missing
  ansible.builtin.command:
    argv: "{{ ['safe-ipam', 'protect', '--check', '--json', safe_ipam_file_flag] + safe_ipam_flags }}"
  check_mode: false
  when: not (ansible_check_mode and safe_ipam_command is changed)
  register: safe_ipam_plan
  failed_when: >-
    safe_ipam_plan.rc not in [0, 1]
    or 'failed' in (safe_ipam_plan.stdout | from_json).steps | map(attribute='state')
  changed_when: >-
    safe_ipam_plan.rc == 1
    and 'todo' in (safe_ipam_plan.stdout | from_json).steps | map(attribute='state')

- name: Protect the host
  ansible.builtin.command:
    argv: "{{ ['safe-ipam', 'protect', '--yes', '--json', safe_ipam_file_flag] + safe_ipam_flags }}"
  when: safe_ipam_plan is changed and not ansible_check_mode
  register: safe_ipam_run
  failed_when: safe_ipam_run.rc not in [0, 1]
  changed_when: safe_ipam_run.rc in [0, 1] and (safe_ipam_run.stdout | from_json).changed

- name: Show the steps that are left
  ansible.builtin.debug:
    msg: "{{ safe_ipam_left }}"
  vars:
    safe_ipam_left: >-
      {{ (safe_ipam_run.stdout | default(safe_ipam_plan.stdout) | from_json).steps
         | selectattr('state', 'in', ['todo', 'pending']) | map(attribute='detail') | list }}
  when: safe_ipam_plan is not skipped and safe_ipam_left | length > 0

- name: Show the keys that daemon.json should get from its owner
  ansible.builtin.debug:
    msg: "{{ safe_ipam_keys | first }}"
  vars:
    safe_ipam_keys: >-
      {{ (safe_ipam_run.stdout | default(safe_ipam_plan.stdout) | from_json).steps
         | selectattr('daemon_json', 'defined') | map(attribute='daemon_json') | list }}
  when: safe_ipam_plan is not skipped and safe_ipam_keys | length > 0
