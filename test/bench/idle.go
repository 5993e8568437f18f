package main

import (
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"

	"safe-ipam/test/lab"
)

// enableIdle installs the command idle as a managed plugin of some type.
func (b bench) enableIdle(d *lab.Docker, name, pluginType string, args ...string) {
	dir := lab.TempDir(b)
	build := exec.Command("go", "build", "-buildvcs=false", "-o", filepath.Join(dir, "rootfs", "idle"), "./test/bench/idle")
	build.Dir = lab.Root(b)
	build.Env = append(os.Environ(), "CGO_ENABLED=0")
	build.Stderr = os.Stderr
	lab.Must(b, build.Run())
	lab.WriteFile(b, filepath.Join(dir, "rootfs", "name"), name) // dockerd refuses two plugins with the same files.

	entrypoint, err := json.Marshal(append([]string{"/idle"}, args...))
	lab.Must(b, err)
	const config = `{"entrypoint": %s, "interface": {"socket": "idle.sock", "types": [%q]}, "network": {"type": "host"}}`
	lab.WriteFile(b, filepath.Join(dir, "config.json"), fmt.Sprintf(config, entrypoint, pluginType))
	d.Docker("plugin create", name, dir)
	d.Docker("plugin enable", name)
}
