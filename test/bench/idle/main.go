// Command idle is an authorization plugin that does nothing, to compare the guard with.
package main

import (
	"log"

	"github.com/docker/go-plugins-helpers/authorization"
)

type allowAll struct{}

func (allowAll) AuthZReq(authorization.Request) authorization.Response {
	return authorization.Response{Allow: true}
}

func (allowAll) AuthZRes(authorization.Request) authorization.Response {
	return authorization.Response{Allow: true}
}

func main() {
	log.Fatal(authorization.NewHandler(allowAll{}).ServeUnix("idle", 0))
}
