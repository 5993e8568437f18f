package protect

import (
	"strings"
	"testing"
	"time"

	"safe-ipam/internal/docker"
	"safe-ipam/test/lab"
)

func TestStartOrder(t *testing.T) {
	compose := func(c *docker.Container, more ...string) {
		c.Needs.Labels = map[string]string{docker.ComposeLabel + "project": "shop", docker.ComposeLabel + "service": c.Name}
		for _, dependsOn := range more {
			c.Needs.Labels[docker.ComposeLabel+"depends_on"] = dependsOn
		}
	}
	for name, c := range map[string]struct {
		relate func(a, b, c *docker.Container)
		want   string
	}{
		"as they were started": {func(a, _, _ *docker.Container) { a.Started = time.Now() }, "b c a"},
		"a sidecar, by id":     {func(a, _, c *docker.Container) { a.Shares = []string{c.ID} }, "c a b"},
		"a link":               {func(a, b, _ *docker.Container) { a.Links = []string{b.Name} }, "b a c"},
		"a cycle":              {func(a, b, _ *docker.Container) { a.Links, b.Links = []string{"b"}, []string{"a"} }, "b a c"},
		"depends_on": {func(a, b, c *docker.Container) {
			compose(a, "b:service_started:false")
			compose(b, "c:service_healthy:true")
			compose(c, "")
		}, "c b a"},
		"Compose 1": {func(a, _, c *docker.Container) {
			compose(a)
			compose(c)
			a.Created = time.Now()
		}, "c a b"},
	} {
		all := running("a", "b", "c")
		c.relate(&all[0], &all[1], &all[2])
		lab.Equal(t, name, strings.Join(inStartOrder(all).Names(), " "), c.want)
	}
}

func TestWhatAnUnfinishedRestartStarts(t *testing.T) {
	began := time.Now()
	all := running("running", "stopped", "stopped-by-a-person", "finished", "lost")
	r := restartRecord{Time: began, Stopped: all[:3].IDs(), Carried: all[3:].IDs()}
	for i := range all[1:] {
		all[1+i].Running = false
	}
	all[2].Started, all[4].ExitCode = began.Add(time.Hour), 255
	lab.Equal(t, "containers", strings.Join(r.due(all).Names(), " "), "stopped lost")
}
