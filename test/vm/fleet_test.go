package vm_test

import (
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"safe-ipam/test/lab"
)

// TestAnsibleRole runs the manual's playbook from the machine's router.
func TestAnsibleRole(t *testing.T) {
	vm := boot(t)
	control := vm.Router
	manual, err := os.ReadFile(filepath.Join(lab.Root(t), "docs/fleets.md"))
	lab.Must(t, err)
	playbook := regexp.MustCompile("(?s)```yaml\n(- hosts.*?)```").FindStringSubmatch(string(manual))[1]
	lab.WriteFile(t, filepath.Join(control.Dir, "netbox.csv"), "Prefix,Description\n10.20.0.0/16,Berlin office\n")
	lab.CopyFile(t, lab.StaticBinary(t), filepath.Join(control.Dir, "safe-ipam"))
	play := func(playbook string, flags ...string) string {
		t.Helper()
		cmd := control.Command("ansible-playbook",
			append(flags, "--inventory", lab.HostAddr+",", "--user", "root", "--private-key", filepath.Join(*image, "key"),
				"--ssh-common-args", "-F none -o StrictHostKeyChecking=no -o UserKnownHostsFile=/dev/null", "--extra-vars",
				"ansible_python_interpreter=/usr/bin/python3",
				lab.WriteFile(t, filepath.Join(control.Dir, "site.yml"), playbook))...)
		cmd.Env = append(cmd.Env, "LC_ALL=C.UTF-8", "ANSIBLE_ROLES_PATH="+filepath.Join(lab.Root(t), "packaging/ansible/roles"),
			"ANSIBLE_HOME="+control.Dir,
			"ANSIBLE_SSH_CONTROL_PATH_DIR=/run", "ANSIBLE_GATHERING=explicit", "ANSIBLE_PIPELINING=true", "ANSIBLE_TIMEOUT=60")
		output := control.Exec(cmd).Expect(t, 0, "failed=0").Stdout
		t.Log(flags, output[strings.LastIndex(output, "ok="):])
		return output
	}
	const everything = `find /etc/safe-ipam /etc/docker /etc/systemd/system /usr/local -printf '%p %s %C@\n' 2>&1 | sort; docker plugin ls; systemctl show --property MainPID docker`
	checkMode := func(playbook string) {
		t.Helper()
		before := vm.Run(everything)
		lab.Omits(t, play(playbook, "--check"), "changed=0")
		lab.Equal(t, "the machine after check mode", vm.Run(everything), before)
	}

	checkMode(playbook)
	play(playbook)
	lab.Contains(t, play(playbook), "changed=0")
	vm.Try("safe-ipam status --verbose").Expect(t, 0, "not protected, since MODE is warn", "10.40.0.0/16 10.50.0.0/16")

	// The agent follows the settings file, and so it is only protect that has work left.
	playbook = strings.Replace(playbook, "      MODE: warn\n", "", 1)
	vm.Run("sed -i /^MODE/d /etc/safe-ipam/settings.conf")
	checkMode(playbook)
	play(playbook)
	lab.Contains(t, play(playbook), "changed=0")
	lab.Equal(t, "a new network", vm.Run(nextSubnet), "172.18.0.0/24")
	const pin = "docker network create --ipam-driver safe-ipam --subnet 10.20.0.0/16 berlin"
	vm.Try(pin).Expect(t, 1, `10.20.0.0/16 overlaps "Berlin office" (netbox.csv)`)

	play(strings.Replace(playbook, "safe_ipam_range_files", "safe_ipam_retired_range_files", 1))
	vm.Run(pin + "; safe-ipam doctor")

	// Another role takes daemon.json over.
	vm.Run("echo {} >/etc/docker/daemon.json")
	lab.Contains(t, play(playbook, "--extra-vars", "safe_ipam_edits_daemon_json=false"), `"default-address-pools"`)
	lab.Contains(t, play(playbook, "--extra-vars", "safe_ipam_edits_daemon_json=false"), "changed=0")
	lab.Equal(t, "daemon.json", vm.Run("cat /etc/docker/daemon.json"), "{}")
}

func TestCloudInitExampleAndTheServiceThatFollowsItsFiles(t *testing.T) {
	vm := boot(t, current)
	vm.Run("dpkg -i " + current + `.deb; rm /etc/cloud/cloud-init.disabled /etc/cloud/cloud.cfg.d/*
mkdir -p /var/lib/cloud/seed/nocloud; cd /var/lib/cloud/seed/nocloud; echo 'instance-id: test' >meta-data; cp /usr/share/safe-ipam/cloud-init.yaml user-data
printf 'datasource_list: [NoCloud]\nnetwork: {config: disabled}\ncloud_init_modules: [write-files]\ncloud_config_modules: [runcmd]\ncloud_final_modules: [scripts-user]\n' >/etc/cloud/cloud.cfg`)
	vm.Reboot()
	vm.Await("cloud-init", "cloud-init status | grep done; safe-ipam protect --check")
	lab.Contains(t, vm.Run(nextSubnet), "10.200.")
	vm.Try("docker network create --ipam-driver safe-ipam --subnet 172.22.0.0/16 bad").Expect(t, 1, "Berlin office")

	const runs = "systemctl show --property MainPID docker safe-ipam-agent; pgrep -f 'safe-ipam.* serv[e]'"
	before := vm.Run(runs)
	vm.Run("chmod 700 /home/dev; echo '172.24.0.0/16 Oslo' >/home/dev/list; chown dev /home/dev/list; " +
		"echo EXCLUDE_FROM=/home/dev/list >>/etc/safe-ipam/settings.conf")
	vm.Await("a file in a home", "safe-ipam check 172.24.0.0/24 | grep Oslo")
	t.Log("a change took effect in ms: ", vm.Run(`began=$(date +%s%3N); echo '172.25.0.0/16 Riga' >>/home/dev/list
until curl -s --unix-socket /run/docker/plugins/safe-ipam.sock -d '' http://driver/SafeIPAM.Files | grep -q Riga; do sleep 0.1; done; echo $(($(date +%s%3N) - began))`))
	vm.Run("rm /home/dev/list; echo MODE=off >>/etc/safe-ipam/settings.conf")
	vm.Await("the findings",
		"journalctl -u safe-ipam-agent | grep code=bad-range-file; journalctl -u safe-ipam-agent | grep code=bad-settings-file")
	lab.Equal(t, "the processes", vm.Run(runs), before)
	vm.Reboot()
	vm.Await("the ranges after a reboot", "docker network create --ipam-driver safe-ipam --subnet 172.25.0.0/24 bad 2>&1 | grep Riga")
}
