package install

import (
	"fmt"
	"testing"

	"safe-ipam/internal/docker"
	"safe-ipam/internal/settings"
	"safe-ipam/test/lab"
)

func TestPlans(t *testing.T) {
	driver := driverSpec([]byte("new"))
	made := func(s spec, name string, enabled bool) *docker.Plugin {
		config, err := s.configWith(nil)
		lab.Must(t, err)
		return &docker.Plugin{Name: name, Enabled: enabled, Config: config}
	}
	same, old, backup := made(driver, "same", true), made(driverSpec([]byte("old")), "old", true), &docker.Plugin{Name: "backup"}
	for name, c := range map[string]struct {
		found installation
		renew bool
		want  Action
	}{
		"a new host":                   {want: Installed},
		"a second run":                 {found: installation{current: same}, want: Unchanged},
		"disabled":                     {found: installation{current: made(driver, "same", false)}, want: Enabled},
		"another build":                {found: installation{current: old}, want: Replaced},
		"from a registry":              {found: installation{current: &docker.Plugin{Name: "pulled", Enabled: true}}, want: Replaced},
		"a setting needs a new one":    {found: installation{current: same}, renew: true, want: Replaced},
		"killed before the removal":    {found: installation{current: old, backup: backup}, want: Replaced},
		"killed after the removal":     {found: installation{backup: backup}, want: Replaced},
		"killed before the last steps": {found: installation{current: made(driver, "same", false), backup: backup}, want: Enabled},
	} {
		lab.Equal(t, name, driver.plan(c.found, c.renew), c.want)
	}
}

func TestTheAgentIsGivenTheEnginesSocket(t *testing.T) {
	agent := agentSpec(nil, "/run/user/engine.sock")
	config, err := agent.configWith(settings.Raw{settings.Metrics: ":9477", settings.Pools: "10.0.0.0/8", "DOCKER_HOST": "unix:///old"})
	lab.Must(t, err)
	var env []string
	for _, variable := range config.Env {
		env = append(env, variable.Name+"="+*variable.Value)
	}
	lab.Equal(t, "environment", fmt.Sprint(env), "[DOCKER_HOST=unix:///run/engine/engine.sock METRICS=:9477 AUTO_MOVE= PROTECT_HOST=]")
	lab.Equal(t, "mounts", *config.Mounts[0].Source+" "+*config.Mounts[1].Source, "/run/user /run/docker/plugins")
	lab.Equal(t, "it is the build for another socket", agentSpec(nil, "/run/docker.sock").isBuildOf(&docker.Plugin{Config: config}), false)
}
