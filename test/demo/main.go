// Command demo replays both outages on throwaway Docker daemons, first with Docker alone
// and then with safe-ipam. No network in it names a driver.
package main

import (
	"fmt"
	"path/filepath"
	"strings"

	"safe-ipam/test/lab"
)

func main() {
	lab.Run(lab.Engine, func(t lab.T) {
		fmt.Println("Setting up. Everything runs in new namespaces, apart from this machine's Docker and network.")
		lab.Scope(t, nestedPin)
		lab.Scope(t, hiddenLAN)
	})
}

// A stage is dockerd that the commands are typed at.
type stage struct{ *lab.Docker }

func (s stage) expect(ok bool) {
	if !ok {
		s.T.Fatalf("That was not what this demo expected.")
	}
}

func (s stage) typed(line string, succeeds bool) {
	fmt.Println("   $", line)
	r := s.Try("sh", "-c", "PATH="+filepath.Dir(lab.StaticBinary(s.T))+":$PATH; "+line)
	if output := r.String(); output != "" {
		fmt.Println("  ", strings.ReplaceAll(output, "\n", "\n   "))
	}
	s.expect(r.Status == 0 == succeeds)
}

func (s stage) observe(what string, works, expected bool) {
	fmt.Printf("   %s: %s\n", what, map[bool]string{true: "works", false: "NO ANSWER"}[works])
	s.expect(works == expected)
}

func nestedPin(t lab.T) {
	machine := lab.NewHost(t)
	machine.Connect()
	outer := machine.StartDocker()
	outer.Docker("network create --subnet 172.30.0.0/16 ci")
	addr := outer.Container("job", "--network ci")
	s := stage{outer.Inside("job").StartDocker()}
	s.InstallBoth()
	egress := func(expected bool) {
		var works bool
		// In real life the outage starts when this cache expires. Docker 29 refills
		// it in a container's first seconds.
		lab.Await(t, "the neighbour cache to settle", func() bool {
			machine.IP("neigh flush all")
			works = s.Pings(lab.Beyond)
			return works == expected
		})
		s.observe("ping "+lab.Beyond+" from the job", works, expected)
	}

	fmt.Printf("\n1. A CI job runs in a container at %s, behind the gateway 172.30.0.1. It has its own Docker daemon.\n", addr)
	egress(true)

	fmt.Println("\n2. A program in the job pins 172.30.0.0/16. Docker agrees, and the new bridge takes the gateway's address.")
	s.typed("docker network create --subnet 172.30.0.0/16 app", true)
	egress(false)
	s.typed("docker network rm app", true)

	fmt.Println("\n3. The same pin, with the guard on.")
	s.typed("safe-ipam guard on --unsupervised", true)
	s.typed("docker network create --subnet 172.30.0.0/16 app", false)
	egress(true)
}

func hiddenLAN(t lab.T) {
	const peer, create = "192.168.20.5", "docker network create app >/dev/null && docker network inspect --format '{{(index " +
		".IPAM.Config 0).Subnet}}' app"
	h := lab.NewHost(t)
	router := h.Connect()
	router.IP("addr add " + peer + " dev lo")
	router.Echo()
	s := stage{h.StartDocker()}
	for i, subnet := range []string{
		"172.18.0.0/15", "172.20.0.0/14", "172.24.0.0/13", "192.168.48.0/20", "192.168.64.0/18", "192.168.128.0/17",
	} {
		s.Docker.Docker("network create --subnet", subnet, fmt.Sprint("old", i))
	}
	conn := h.Dial(peer)
	connection := func(expected bool) { s.observe("the connection to "+peer, lab.Echoes(conn), expected) }

	fmt.Printf("\n4. Another host has used up Docker's 172.x blocks. It talks to %s, on a LAN behind its router.\n", peer)
	connection(true)

	fmt.Println("\n5. A new network, such as Compose makes for any project, lands on that LAN.")
	s.typed(create, true)
	connection(false)
	s.typed("docker network rm app", true)
	lab.Await(t, "the connection to recover", func() bool { return lab.Echoes(conn) })

	fmt.Println("\n6. The same network, on a protected host. This one has no systemd, so it needs --restart.")
	s.typed("safe-ipam protect --yes --restart", true)
	s.typed(create, true)
	connection(true)
}
