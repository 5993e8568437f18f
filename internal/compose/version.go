package compose

import (
	"context"
	"fmt"
	"os/exec"
	"slices"
	"strings"
	"time"
)

// A Version is a Compose's. The zero value stands for one that is not installed, or does not say.
type Version [3]int

func (v Version) String() string {
	return fmt.Sprintf("%d.%d.%d", v[0], v[1], v[2])
}

func (v Version) isBefore(other Version) bool {
	return v != Version{} && slices.Compare(v[:], other[:]) < 0
}

// DropsOptions reports whether it fails to pass ipam.options to dockerd.
func (v Version) DropsOptions() bool {
	return v[0] >= 2 && v.isBefore(Version{5, 5, 1})
}

// FirstWithOverrideTag is the first that knows !override. Any earlier one adds an override's subnet to the project's own.
func FirstWithOverrideTag() Version {
	return Version{2, 24, 4}
}

// LacksOverrideTag reports whether it is known to be older than that.
func (v Version) LacksOverrideTag() bool {
	return v.isBefore(FirstWithOverrideTag())
}

// installedVersion returns the version of the Compose that this user would run.
func installedVersion(ctx context.Context) Version {
	const patience = 10 * time.Second // Compose 1 is slow to start.
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	for _, command := range [][]string{{"docker", "compose"}, {"docker-compose"}} {
		output, err := exec.CommandContext(ctx, command[0], append(command[1:], "version", "--short")...).Output()
		if err == nil {
			return parseVersion(string(output))
		}
	}
	return Version{}
}

func parseVersion(printed string) (v Version) {
	if _, err := fmt.Sscanf(strings.TrimPrefix(printed, "v"), "%d.%d.%d", &v[0], &v[1], &v[2]); err != nil {
		return Version{}
	}
	return v
}
