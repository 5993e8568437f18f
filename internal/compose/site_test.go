package compose

import (
	"testing"

	"safe-ipam/test/lab"
)

func TestWhichComposeDropsOptions(t *testing.T) {
	for printed, want := range map[string]string{
		"1.29.2\n": "", "v2.0.0\n": "2.0.0", "2.40.3-desktop.1\n": "2.40.3", "2.24.6+ds1-0ubuntu2\n": "2.24.6", "5.5.0\n": "5.5.0", "5.5.1\n": "", "5.10.0\n": "", "dev\n": "",
	} {
		lab.Equal(t, printed, dropping(printed), want)
	}
}
