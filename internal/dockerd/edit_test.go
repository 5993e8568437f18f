package dockerd

import (
	"strings"
	"testing"

	"safe-ipam/test/lab"
)

func TestUndoneKeepsOthersEdits(t *testing.T) {
	file := func(content string) *File {
		f, err := Parse("daemon.json", []byte(content))
		lab.Must(t, err)
		return f
	}
	for name, c := range map[string]struct{ before, after, now, want string }{
		"nothing since":            {`{"a":1}`, `{"a":1,"bip":"x"}`, `{"a":1,"bip":"x"}`, `{"a":1}`},
		"never made":               {`{"bip":"w"}`, `{"bip":"x","p":[1]}`, `{"bip":"w"}`, `{"bip":"w"}`},
		"another key":              {`{"bip":"w"}`, `{"bip":"x"}`, `{"b":2,"bip":"x"}`, `{"b":2,"bip":"w"}`},
		"the same key":             {`{"bip":"w"}`, `{"bip":"x"}`, `{"bip":"y"}`, `{"bip":"y"}`},
		"the key is deleted":       {`{"bip":"w"}`, `{"bip":"x"}`, `{}`, `{}`},
		"only reformatted":         {`{}`, `{"p":[{"a":1,"b":2}]}`, `{"p": [ {"b":2.0, "a":1} ]}`, `{}`},
		"an entry is added":        {`{"p":[1,2]}`, `{"p":[2,3]}`, `{"p":[2,3,4]}`, `{"p":[1,2,4]}`},
		"a kept entry is removed":  {`{"p":[1,2]}`, `{"p":[2,3]}`, `{"p":[3]}`, `{"p":[1]}`},
		"one of ours is removed":   {`{}`, `{"p":[3,4]}`, `{"p":[4]}`, `{}`},
		"the list is another's":    {`{"p":[1]}`, `{"p":[3]}`, `{"p":[5]}`, `{"p":[5]}`},
		"a list that was empty":    {`{"p":[]}`, `{"p":[3,4]}`, `{"p":[4]}`, `{"p":[]}`},
		"an old entry is put back": {`{"p":[1]}`, `{"p":[3]}`, `{"p":[3,1]}`, `{"p":[1]}`},
	} {
		got := file(c.now).Undone(file(c.before).EditsTo(file(c.after))).JSON()
		lab.Equal(t, name, strings.Join(strings.Fields(string(got)), ""), c.want)
	}
}
