package setup

import (
	"cmp"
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
		return &docker.Plugin{Name: name, Enabled: enabled, Entrypoint: config.Entrypoint}
	}
	same, old, backup := made(driver, "same", true), made(driverSpec([]byte("old")), "old", true), &docker.Plugin{Name: "backup"}
	for name, c := range map[string]struct {
		found installation
		renew bool
		want  string
	}{
		"a new host":                   {want: "installed from "},
		"a second run":                 {found: installation{same, nil}, want: "unchanged from "},
		"disabled":                     {found: installation{made(driver, "same", false), nil}, want: "enabled from "},
		"another build":                {found: installation{old, nil}, want: "replaced from old"},
		"from a registry":              {found: installation{&docker.Plugin{Name: "pulled", Enabled: true}, nil}, want: "replaced from pulled"},
		"a setting needs a new one":    {found: installation{same, nil}, renew: true, want: "replaced from same"},
		"killed before the removal":    {found: installation{old, backup}, want: "replaced from old"},
		"killed after the removal":     {found: installation{nil, backup}, want: "replaced from backup"},
		"killed before the last steps": {found: installation{made(driver, "same", false), backup}, want: "enabled from "},
	} {
		p := driver.plan(c.found, c.renew)
		lab.Equal(t, name, fmt.Sprint(p.action, " from ", cmp.Or(p.source, &docker.Plugin{}).Name), c.want)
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
	lab.Equal(t, "environment", fmt.Sprint(env), "[DOCKER_HOST=unix:///run/engine/engine.sock METRICS=:9477 AUTO_MOVE=]")
	lab.Equal(t, "mounts", *config.Mounts[0].Source+" "+*config.Mounts[1].Source, "/run/user /run/docker/plugins")
	lab.Equal(t, "it is the build for another socket", agentSpec(nil, "/run/docker.sock").isBuildOf(&docker.Plugin{Entrypoint: config.Entrypoint}), false)
}
