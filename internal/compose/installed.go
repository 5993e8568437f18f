package compose

import (
	"context"
	"fmt"
	"os/exec"
	"slices"
	"strings"
	"time"
)

// Dropping returns the version of the Compose that this user would run, if it does not pass
// ipam.options to the engine.
func Dropping(ctx context.Context) string {
	ctx, cancel := context.WithTimeout(ctx, 10*time.Second)
	defer cancel()
	for _, command := range [][]string{{"docker", "compose"}, {"docker-compose"}} {
		output, err := exec.CommandContext(ctx, command[0], append(command[1:], "version", "--short")...).Output()
		if err == nil {
			return dropping(string(output))
		}
	}
	return ""
}

func dropping(version string) string {
	var major, minor, patch int
	_, err := fmt.Sscanf(strings.TrimPrefix(version, "v"), "%d.%d.%d", &major, &minor, &patch)
	if err != nil || major < 2 || slices.Compare([]int{major, minor, patch}, []int{5, 5, 0}) > 0 {
		return ""
	}
	return fmt.Sprintf("%d.%d.%d", major, minor, patch)
}
