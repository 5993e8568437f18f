package client

import (
	"context"
	"errors"
	"time"

	"github.com/sethvargo/go-retry"

	"safe-ipam/internal/api"
	"safe-ipam/internal/settings"
	"safe-ipam/internal/site"
	"safe-ipam/ipam/codes"
)

// A load of the files is tried again if someone else's has come between, or the driver was stopping.
const (
	loadRetries = 3
	loadPause   = 300 * time.Millisecond
)

// Activity says at once what the driver has done since it started.
func (c *Client) Activity(ctx context.Context) (api.Activity, error) {
	return Call(ctx, c, api.ActivityMethod, api.ActivityRequest{})
}

// Settings returns the driver's record. The files may be long, so they are fetched only if they are not the known ones.
func (c *Client) Settings(ctx context.Context, known settings.Files) (record settings.Record, _ error) {
	activity, err := c.Activity(ctx)
	if err != nil || activity.Stored == nil {
		return record, err
	}
	record.Stored = *activity.Stored
	switch activity.Files {
	case "":
	case known.Digest:
		record.Files = known
	default:
		record.Files, err = Call(ctx, c, api.FilesMethod, api.None{})
	}
	return record, err
}

// SendFiles gives the driver a reading of the files.
func (c *Client) SendFiles(ctx context.Context, req api.LoadRequest) error {
	_, err := Call(ctx, c, api.LoadFilesMethod, req)
	return err
}

// Set changes settings, and gives the driver the files as this process sees them. The files come first, so that
// the edits are the later change, and last, since the edits may name other files.
func (c *Client) Set(ctx context.Context, edits []settings.Edit) (result api.SetResult, _ error) {
	var files settings.Files
	var loaded bool
	loader := site.NewLoader()
	send := func(req api.LoadRequest) error {
		err := c.SendFiles(ctx, req)
		if errors.As(err, new(codes.Refusal)) {
			return retry.RetryableError(err)
		}
		loaded = true
		return err
	}
	loadFiles := func() error {
		return retry.Do(ctx, retry.WithMaxRetries(loadRetries, retry.NewConstant(loadPause)), func(ctx context.Context) error {
			record, err := c.Settings(ctx, files)
			if err != nil {
				return err
			}
			files, err = loader.Load(record, send)
			return err
		})
	}

	err := loadFiles()
	if err != nil || len(edits) == 0 {
		return api.SetResult{Changed: loaded}, err
	}
	if result, err = Call(ctx, c, api.SetMethod, edits); err != nil {
		return result, err
	}
	err = loadFiles()
	result.Changed = result.Changed || loaded
	return result, err
}
