package wrap

import (
	"cmp"
	"context"
	"os"

	"golang.org/x/sys/unix"

	"safe-ipam/internal/docker"
	"safe-ipam/internal/dockerd"
	"safe-ipam/internal/socket"
	"safe-ipam/internal/systemd/fallback"
	"safe-ipam/internal/systemd/watchdog"
)

// superviseGuard has the guard fail open until stop is called. The agent must be listening.
func superviseGuard(notef func(string, ...any)) (stop func(), _ error) {
	l, err := socket.Listen(fallback.Socket)
	if err == nil {
		err = fallback.Link(fallback.AgentSocket)
	}
	if err != nil {
		return nil, err
	}
	go func() {
		_ = fallback.Serve(l, func() { notef("the guard is away, so networks are made unjudged until it is back") })
	}()
	ctx, cancel := context.WithCancel(context.Background())
	go watchdog.Watch(ctx, fallback.AgentSocket, watchdog.GuardPace, func(health watchdog.Health) {
		to := fallback.Socket
		switch health {
		case watchdog.Answers:
			to = fallback.AgentSocket
		case watchdog.Killed:
			notef("'safe-ipam agent' has hung, and is killed")
		}
		if ctx.Err() == nil {
			_ = fallback.Link(to) // The next look tries again.
		}
	})
	return func() {
		cancel()
		l.Release()
		_ = os.Remove(fallback.Path())
	}, nil
}

// serveConfig gives dockerd its file with the guard added, each time that it reads it.
//
// A reload drops an authorization plugin that is given as a flag, so the guard has to be in a file. The administrator's
// may be read-only, or the host's. A copy would miss what an entrypoint writes there before it starts
// dockerd, and what someone edits before a reload. So dockerd reads a pipe.
func serveConfig(given dockerd.Flags, notef func(string, ...any)) (stop func(), _ error) {
	const path = dockerd.WrapConfigFile
	renew := func() error {
		_ = os.Remove(path + ".new") // A killed run may have left it.
		if err := unix.Mkfifo(path+".new", 0o600); err != nil {
			return err
		}
		return os.Rename(path+".new", path)
	}
	if err := renew(); err != nil {
		return nil, err
	}
	go func() {
		for {
			pipe, err := os.OpenFile(path, os.O_WRONLY, 0) // This waits for a reader.
			if err != nil {
				return
			}
			config, found := dockerd.Wrapped() // The entrypoint may have named another file.
			if !found {
				config = dockerd.ReadConfig(given, "")
			}
			content := config.File.WithList(string(dockerd.Authorizers), append(config.OtherAuthorizers(), docker.HostAgentName)).JSON()
			renewal := renew() // Whatever else has failed, the next reader gets a pipe of its own, or this one might never see an end.
			if err = cmp.Or(config.FileErr, renewal); err != nil {
				notef("%v", err)
				content = []byte(err.Error()) // It is no JSON, so dockerd keeps the settings that it has.
			}
			_, _ = pipe.Write(content)
			_ = pipe.Close()
		}
	}()
	return func() { _ = os.Remove(path) }, nil
}
