package service

import (
	"errors"
	"fmt"
	"slices"

	"safe-ipam/internal/api"
	"safe-ipam/internal/settings"
	"safe-ipam/internal/store"
	"safe-ipam/ipam"
)

// A configuration is the settings at one moment. It is replaced, never changed.
type configuration struct {
	settings.Settings
	stored settings.Stored
	// unreadable says why the values of the set command are missing, if they are.
	unreadable error
}

func (s *Service) configure(stored settings.Stored, unreadable error) {
	c := &configuration{settings.Parse(stored.InForce()), stored, unreadable}
	if unreadable != nil && c.Err == nil {
		c.Err = fmt.Errorf("bad setting: %w; give its values again with 'safe-ipam set'", unreadable)
	}
	s.config.Store(c)
	s.log.SetLevel(c.LogLevel)
	s.activity.revise()
	s.sampler.host.Kick() // A new EXCLUDE may lie over a network.
}

// loadSettings is part of load, which has locked the directory.
func (s *Service) loadSettings() {
	old, unreadable := store.ReadSettings(s.cfg.StateDir)
	stored := old.StartedWith(s.cfg.Start.Values)
	s.configure(stored, unreadable)
	if unreadable == nil {
		s.keepStart(old, stored)
	}
	if err := s.config.Load().Err; err != nil {
		s.log.Errorf("%v; new networks are refused until that is mended", err)
	}
}

// keepStart stores what a start has changed. If that fails, the next start comes to
// the same result.
func (s *Service) keepStart(old, stored settings.Stored) {
	for name := range old.Set {
		if _, still := stored.Set[name]; !still {
			s.log.WithField("value", stored.Started[name]).Infof("%s is started with a new value, which replaces the one from 'safe-ipam set'", name)
		}
	}
	if !stored.Equal(old) {
		if err := store.WriteSettings(s.cfg.StateDir, stored); err != nil {
			s.log.WithError(err).Warn("cannot store the settings")
		}
	}
}

// agentStartedWith takes the agent's own settings, for the agent keeps no state.
func (s *Service) agentStartedWith(start settings.Start) {
	values := settings.Raw{}
	for _, name := range settings.AgentNames() {
		values[name] = start.Values[name]
	}
	if c := s.config.Load(); c.stored.StartedWith(values).Equal(c.stored) {
		return
	}
	_ = s.with(func(*ipam.Allocator) error {
		c := s.config.Load()
		stored := c.stored.StartedWith(values)
		if s.configure(stored, c.unreadable); c.unreadable == nil {
			s.keepStart(c.stored, stored)
		}
		return nil
	})
}

// Set changes settings, all or none. A request under way keeps those it began with.
func (s *Service) Set(edits []settings.Edit) (api.SetResult, error) {
	if len(edits) == 0 {
		return api.SetResult{}, errors.New("no setting is named, so nothing was changed")
	}
	return ask(s, func(*ipam.Allocator) (result api.SetResult, _ error) {
		old := s.config.Load()
		stored, err := old.stored.Edited(edits)
		if err != nil {
			return result, err
		}
		if result.Changed = !stored.Equal(old.stored) || old.unreadable != nil; result.Changed {
			if err := store.WriteSettings(s.cfg.StateDir, stored); err != nil {
				return result, fmt.Errorf("safe-ipam cannot store its settings, so nothing was changed: %w%s", err, diskAdvice(err))
			}
			s.configure(stored, nil)
		}
		for _, v := range s.values() {
			if slices.ContainsFunc(edits, func(e settings.Edit) bool { return e.Name == v.Name }) {
				result.Settings = append(result.Settings, v)
			}
			if v.Value != old.stored.InForce()[v.Name] {
				s.log.WithField("value", v.Value).Infof("%s is changed", v.Name)
			}
		}
		return result, nil
	})
}

func (s *Service) values() []settings.Value {
	return s.config.Load().stored.Values(slices.Concat(s.cfg.Start.Flagged, s.agent.flagged()))
}
